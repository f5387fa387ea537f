target_sources(attn_check PRIVATE entry_points.cpp tables.cpp)

file(GLOB modules CONFIGURE_DEPENDS attn_check/*.py attn_check/py.typed)
foreach(file ${modules})
  get_filename_component(name ${file} NAME)
  configure_file(${file} ${ATTN_PACKAGE_DIR}/${name} COPYONLY)
endforeach()
configure_file(attn_check/startup/sitecustomize.py ${ATTN_PACKAGE_DIR}/startup/sitecustomize.py COPYONLY)
