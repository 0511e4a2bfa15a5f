// An ICU data library with no items, which an installed Tandem has in place of the real 33 MB.
// libcurl loads ICU only through libpsl, which it asks about the domains of cookies, and `tandem`
// never turns cookies on. ICU reports a missing item as an error, should anything look for one.

#include <unicode/udata.h>

#include <cstdint>

// The layout of ICU's "common data": a header, and then a table of contents.
struct alignas(16) EmptyIcuData {
  uint16_t header_bytes = 32;
  uint8_t magic[2] = {0xda, 0x27};
  UDataInfo info = {.size = sizeof(UDataInfo),
                    .isBigEndian = U_IS_BIG_ENDIAN,
                    .charsetFamily = U_CHARSET_FAMILY,
                    .sizeofUChar = U_SIZEOF_UCHAR,
                    .dataFormat = {'C', 'm', 'n', 'D'},
                    .formatVersion = {1}};
  alignas(16) uint32_t items = 0;
};

extern "C" const EmptyIcuData U_ICUDATA_ENTRY_POINT = {};
