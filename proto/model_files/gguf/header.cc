#include "proto/model_files/gguf/header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr size_t kFirstHeaderBytes = 256 << 10;
constexpr size_t kMaxGgufHeaderBytes = 64 << 20;  // The largest vocabularies take a quarter of it.
constexpr uint64_t kMaxGgufEntries = 1 << 16;     // Of keys, and of tensors.
constexpr uint64_t kMaxGgufListItems = 1 << 22;
constexpr size_t kMaxGgufNameBytes = 256;
constexpr uint32_t kMaxGgufDimensions = 4;
constexpr uint64_t kMaxGgufExtent = 1 << 30;
constexpr uint64_t kMaxGgufElements = uint64_t{1} << 40;
constexpr uint64_t kMaxGgufOffset = uint64_t{1} << 50;
constexpr uint32_t kDefaultGgufAlignment = 32;

enum class GgufType : uint8_t {
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kFloat32,
  kBool,
  kString,
  kList,
  kUint64,
  kInt64,
  kFloat64,
};
// By GgufType. A string starts with its length, in 8 bytes.
constexpr auto kGgufValueBytes = std::to_array<size_t>({1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8});

constexpr bool IsType(uint32_t id, GgufType type) { return id == static_cast<uint32_t>(type); }

// Reads little-endian values. Past the end it gives zeros, and remembers that.
class GgufCursor {
 public:
  explicit GgufCursor(std::string_view bytes, size_t offset = 0) : bytes_(bytes), offset_(offset) {}

  size_t offset() const { return offset_; }
  bool ran_out() const { return ran_out_; }

  std::string_view Take(uint64_t count) {
    ran_out_ = ran_out_ || count > bytes_.size() - offset_;
    if (ran_out_) return {};
    offset_ += count;
    return bytes_.substr(offset_ - count, count);
  }

  template <class T>
  T Number() {
    T value = 0;
    Take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  std::string_view String() { return Take(Number<uint64_t>()); }

 private:
  std::string_view bytes_;
  size_t offset_;
  bool ran_out_ = false;
};

// 1e-5 in place of 9.999999747e-6.
double ShortestDecimal(float value) {
  std::array<char, 32> text{};
  const char* end = std::to_chars(text.begin(), text.end(), value).ptr;
  double decimal = value;
  std::from_chars(text.data(), end, decimal);
  return decimal;
}

Json ReadGgufValue(GgufCursor& cursor, uint32_t type) {
  switch (static_cast<GgufType>(type)) {
    case GgufType::kUint8:
      return cursor.Number<uint8_t>();
    case GgufType::kInt8:
      return cursor.Number<int8_t>();
    case GgufType::kUint16:
      return cursor.Number<uint16_t>();
    case GgufType::kInt16:
      return cursor.Number<int16_t>();
    case GgufType::kUint32:
      return cursor.Number<uint32_t>();
    case GgufType::kInt32:
      return cursor.Number<int32_t>();
    case GgufType::kUint64:
      return cursor.Number<uint64_t>();
    case GgufType::kInt64:
      return cursor.Number<int64_t>();
    case GgufType::kFloat32:
      return ShortestDecimal(cursor.Number<float>());
    case GgufType::kFloat64:
      return cursor.Number<double>();
    case GgufType::kBool:
      return cursor.Number<uint8_t>() != 0;
    default:
      return cursor.String();
  }
}

}  // namespace

// Fills in a header from its `bytes_`. If they end too soon, its result means nothing.
class GgufHeaderParser {
 public:
  GgufHeaderParser(const std::string& file, GgufHeader& header)
      : file_(file), header_(header), cursor_(header.bytes_) {}

  const GgufCursor& cursor() const { return cursor_; }

  absl::Status Parse() {
    header_.metadata_.clear();
    header_.tensors_.clear();
    RETURN_IF_ERROR(RefuseLfsPointer(header_.bytes_, file_));
    if (cursor_.Take(4) != "GGUF") return Refuse("it does not start as a GGUF file does");
    const auto version = cursor_.Number<uint32_t>();
    if (version != 0 && (version & 0xFFFF) == 0) {
      return Refuse("it is big-endian; only little-endian GGUF files are supported");
    }
    if (version != 2 && version != 3) {
      return Refuse("it is of GGUF version ", version, "; 2 and 3 are supported");
    }
    const auto tensors = cursor_.Number<uint64_t>();
    const auto keys = cursor_.Number<uint64_t>();
    if (std::max(tensors, keys) > kMaxGgufEntries) {
      return Refuse("it has ", tensors, " tensors and ", keys, " keys; the limit for each is ",
                    kMaxGgufEntries);
    }
    for (uint64_t i = 0; i < keys; ++i) RETURN_IF_ERROR(ParseEntry());
    for (uint64_t i = 0; i < tensors; ++i) RETURN_IF_ERROR(ParseTensor());
    return PlaceTensors();
  }

 private:
  template <class... Reason>
  absl::Status Refuse(const Reason&... reason) const {
    return absl::InvalidArgumentError(absl::StrCat(file_, ": ", reason...));
  }

  absl::StatusOr<std::string> ParseName() {
    const std::string_view name = cursor_.String();
    if (name.empty() || name.size() > kMaxGgufNameBytes ||
        !std::ranges::all_of(name, absl::ascii_isprint)) {
      return Refuse("it has the name \"", absl::CHexEscape(name.substr(0, 40)),
                    "\"; a name must be 1 to ", kMaxGgufNameBytes, " printable ASCII characters");
    }
    return std::string(name);
  }

  absl::Status ParseEntry() {
    ASSIGN_OR_RETURN(const std::string key, ParseName());
    auto type = cursor_.Number<uint32_t>();
    const bool is_list = IsType(type, GgufType::kList);
    if (is_list) type = cursor_.Number<uint32_t>();
    const uint64_t count = is_list ? cursor_.Number<uint64_t>() : 1;
    if (IsType(type, GgufType::kList)) return Refuse(key, " is a list of lists, which is not read");
    if (type >= kGgufValueBytes.size()) return Refuse(key, " has the unknown type ", type);
    if (count > kMaxGgufListItems) {
      return Refuse(key, " has ", count, " items; the limit is ", kMaxGgufListItems);
    }
    if (!header_.metadata_.insert({key, {type, is_list, count, cursor_.offset()}}).second) {
      return Refuse("it has the key ", key, " twice");
    }
    if (IsType(type, GgufType::kString)) {
      for (uint64_t i = 0; i < count && !cursor_.ran_out(); ++i) cursor_.String();
    } else {
      cursor_.Take(count * kGgufValueBytes[type]);
    }
    return absl::OkStatus();
  }

  absl::Status ParseTensor() {
    GgufTensor& tensor = header_.tensors_.emplace_back();
    ASSIGN_OR_RETURN(tensor.name, ParseName());
    const auto dimensions = cursor_.Number<uint32_t>();
    if (dimensions == 0 || dimensions > kMaxGgufDimensions) {
      return Refuse("tensor ", tensor.name, " has ", dimensions, " dimensions; it must have 1 to ",
                    kMaxGgufDimensions);
    }
    uint64_t elements = 1;
    for (uint32_t i = 0; i < dimensions; ++i) {
      const auto extent = cursor_.Number<uint64_t>();
      if (extent == 0 || extent > std::min(kMaxGgufExtent, kMaxGgufElements / elements)) {
        return Refuse("tensor ", tensor.name, " has the impossible extent ", extent);
      }
      elements *= extent;
      tensor.shape.insert(tensor.shape.begin(), static_cast<int64_t>(extent));
    }
    tensor.type = cursor_.Number<uint32_t>();
    tensor.offset = cursor_.Number<uint64_t>();
    if (tensor.offset <= kMaxGgufOffset) return absl::OkStatus();
    return Refuse("tensor ", tensor.name, " has the impossible offset ", tensor.offset);
  }

  // The file counts offsets from the first aligned byte after the header.
  absl::Status PlaceTensors() {
    Json alignment = header_.Value("general.alignment");
    if (alignment.is_null()) alignment = kDefaultGgufAlignment;
    if (!alignment.is_number_integer() || !std::has_single_bit(alignment.get<uint64_t>()) ||
        alignment.get<uint64_t>() > kMaxGgufExtent) {
      return Refuse("general.alignment must be a power of two");
    }
    const auto step = alignment.get<uint64_t>();
    const uint64_t data_start = (cursor_.offset() + step - 1) / step * step;
    for (GgufTensor& tensor : header_.tensors_) tensor.offset += data_start;
    return absl::OkStatus();
  }

  const std::string& file_;
  GgufHeader& header_;
  GgufCursor cursor_;
};

absl::StatusOr<GgufHeader> GgufHeader::Read(const std::string& file, uint64_t file_bytes,
                                            Extender extend) {
  GgufHeader header;
  for (size_t size = kFirstHeaderBytes; size <= kMaxGgufHeaderBytes; size *= 2) {
    RETURN_IF_ERROR(extend(header.bytes_, std::min(size, file_bytes)));
    GgufHeaderParser parser(file, header);
    const absl::Status status = parser.Parse();
    if (!parser.cursor().ran_out()) {
      RETURN_IF_ERROR(status);
      header.bytes_.resize(parser.cursor().offset());
      return header;
    }
    if (size >= file_bytes) {
      return absl::DataLossError(absl::StrCat(file, " is truncated: its ", file_bytes,
                                              " bytes end in its header; download it again"));
    }
  }
  return absl::InvalidArgumentError(absl::StrCat(file, ": its header is longer than the limit of ",
                                                 kMaxGgufHeaderBytes >> 20, " MiB"));
}

absl::StatusOr<GgufHeader> GgufHeader::Read(const std::filesystem::path& file) {
  const std::string failure = "cannot read " + file.string();
  std::error_code error;
  const uintmax_t file_bytes = std::filesystem::file_size(file, error);
  if (error) return absl::ErrnoToStatus(error.value(), failure);
  std::ifstream input(file, std::ios::binary);
  if (!input) return absl::ErrnoToStatus(errno, failure);
  return Read(file.string(), file_bytes, [&](std::string& bytes, size_t size) {
    const size_t have = bytes.size();
    bytes.resize(size);
    input.read(&bytes[have], static_cast<std::streamsize>(size - have));
    return input ? absl::OkStatus() : absl::DataLossError(failure);
  });
}

std::vector<std::string> GgufHeader::KeysStartingWith(std::string_view prefix) const {
  std::vector<std::string> keys;
  for (const auto& [key, entry] : metadata_) {
    if (key.starts_with(prefix)) keys.push_back(key);
  }
  return keys;
}

Json GgufHeader::Value(std::string_view key) const {
  const auto found = metadata_.find(key);
  if (found == metadata_.end()) return nullptr;
  const Entry& entry = found->second;
  GgufCursor cursor(bytes_, entry.offset);
  if (!entry.is_list) return ReadGgufValue(cursor, entry.type);
  Json list = Json::array();
  for (uint64_t i = 0; i < entry.count; ++i) list.push_back(ReadGgufValue(cursor, entry.type));
  return list;
}

std::vector<std::string_view> GgufHeader::Strings(std::string_view key) const {
  const auto found = metadata_.find(key);
  if (found == metadata_.end()) return {};
  const Entry& entry = found->second;
  if (!entry.is_list || !IsType(entry.type, GgufType::kString)) return {};
  GgufCursor cursor(bytes_, entry.offset);
  std::vector<std::string_view> strings(entry.count);
  for (std::string_view& string : strings) string = cursor.String();
  return strings;
}

}  // namespace tandem
