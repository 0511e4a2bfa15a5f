# Copies SOURCE to OUTPUT with the text RIGHT replaced by WRONG.
file(READ ${SOURCE} text)
string(FIND "${text}" "${RIGHT}" found)
if(found EQUAL -1)
  message(FATAL_ERROR "${SOURCE} no longer has \"${RIGHT}\"; plant the fault elsewhere")
endif()
string(REPLACE "${RIGHT}" "${WRONG}" text "${text}")
file(WRITE ${OUTPUT} "${text}")
