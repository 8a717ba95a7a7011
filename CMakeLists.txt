cmake_minimum_required(VERSION 3.20.6...3.22.6 FATAL_ERROR)

project(TissueShift)

# The repository's public address, here and in TissueShift.json, is a placeholder until it has one.
set(EXTENSION_HOMEPAGE "https://example.org/TissueShift")
set(RAW_FILES "${EXTENSION_HOMEPAGE}/raw/main")
set(EXTENSION_ICONURL "${RAW_FILES}/TissueShift.png")
set(EXTENSION_SCREENSHOTURLS
  "${RAW_FILES}/docs/images/BrainShift.jpg ${RAW_FILES}/docs/images/LiverResidual.jpg ${RAW_FILES}/docs/images/ContourMap.jpg")
set(EXTENSION_CATEGORY "Registration")
set(EXTENSION_CONTRIBUTORS "The TissueShift developers")
set(EXTENSION_DESCRIPTION "Shows where soft tissue has moved since it was scanned. Research software, not a medical device.")
set(EXTENSION_DEPENDS "PyTorch")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

add_subdirectory(BrainShift)
add_subdirectory(LiverResidual)
add_subdirectory(ContourMap)

# The engine and its models ship beside the three modules.
file(GLOB_RECURSE ENGINE_SCRIPTS CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} tissueshift/*.py)
file(GLOB_RECURSE ENGINE_RESOURCES CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} Resources/*)
slicerMacroBuildScriptedModule(NAME TissueShiftEngine SCRIPTS ${ENGINE_SCRIPTS} RESOURCES ${ENGINE_RESOURCES})

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
