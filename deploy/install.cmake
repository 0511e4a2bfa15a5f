# What `cmake --install` puts where. The programs find their libraries by a relative path, so the
# result can be moved, and needs neither the checkout nor the toolchain.

# `tandem` is in both components: it downloads models for the other two.
function(tandem_component name)
  foreach(target tandem ${ARGN})
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
    install(TARGETS ${target} RUNTIME DESTINATION bin COMPONENT ${name}
            LIBRARY DESTINATION lib COMPONENT ${name})
    install(CODE "set(binary \"$<TARGET_FILE:${target}>\")
                  set(toolchain \"${CMAKE_PREFIX_PATH}\")
                  set(strip \"${CMAKE_STRIP}\")
                  include(\"${CMAKE_CURRENT_FUNCTION_LIST_DIR}/install_libraries.cmake\")"
            COMPONENT ${name})
  endforeach()
endfunction()

tandem_component(router tandem-router)
tandem_component(worker tandem-worker)
if(TARGET tandem_cuda)
  tandem_component(worker tandem_cuda)
endif()
install(PROGRAMS ${CMAKE_CURRENT_LIST_DIR}/tandem-ranks DESTINATION bin COMPONENT worker)
