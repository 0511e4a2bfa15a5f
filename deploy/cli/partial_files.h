#pragma once

// A blob is downloaded into BLOB.WRITER.incomplete, where WRITER is a WriterTag. The lock on a blob
// only saves work: on some network file systems it does nothing, so no two writers share a file.

#include <cstdint>
#include <filesystem>

namespace tandem {

// The most bytes of `blob` that any download, running or not, has written.
int64_t PartialBytes(const std::filesystem::path& blob);

// Returns this thread's partial file, which starts with the most that others have written. It takes
// over a file whose writer is gone, and copies one whose writer may still run.
std::filesystem::path ClaimPartialFile(const std::filesystem::path& blob);

// For when `blob` is whole. A writer that still runs then finds the blob in place of its file.
void RemovePartialFiles(const std::filesystem::path& blob);

}  // namespace tandem
