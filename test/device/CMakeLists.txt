# The simulated GPU. A C++ program gets it by linking or preloading the library.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(test-device SHARED ${sources})
fsdp_set_options(test-device)
target_include_directories(test-device PRIVATE .. ${PROJECT_SOURCE_DIR}/csrc)
target_compile_options(test-device PRIVATE -O1) # Every operator of a test goes through it.
target_link_libraries(test-device PUBLIC fsdp::fsdp)
set_target_properties(test-device PROPERTIES UNITY_BUILD ${FSDP_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)

# With this folder on PYTHONPATH, `import torch` loads it, as it would a vendor's plug-in.
if(FSDP_BUILD_PYTHON)
  set(plugin ${PROJECT_BINARY_DIR}/sim)
  Python_add_library(test-device-python MODULE WITH_SOABI python/module.cpp)
  fsdp_set_options(test-device-python)
  target_include_directories(test-device-python PRIVATE .. ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_options(test-device-python PRIVATE -O0)
  target_link_libraries(test-device-python
                        PRIVATE test-device ${FSDP_TORCH_PREFIX}/lib/libtorch_python.so)
  set_target_properties(test-device-python PROPERTIES
    OUTPUT_NAME _torch_sim LIBRARY_OUTPUT_DIRECTORY ${plugin} CXX_VISIBILITY_PRESET hidden)
  file(WRITE ${plugin}/torch_sim-0.dist-info/METADATA "Name: torch_sim\nVersion: 0\n")
  file(WRITE ${plugin}/torch_sim-0.dist-info/entry_points.txt
       "[torch.backends]\nsim = torch_sim:install\n")
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/python/torch_sim.py ${plugin}/torch_sim.py SYMBOLIC)
endif()
