slicerMacroBuildScriptedModule(
  NAME ContourMap
  SCRIPTS
    ContourMap.py
    ContourMapLib/__init__.py
    ContourMapLib/application.py
    ContourMapLib/choices.py
    ContourMapLib/logic.py
    ContourMapLib/planning.py
    ContourMapLib/playback.py
    ContourMapLib/review.py
    ContourMapLib/views.py
    ContourMapLib/widget.py
  RESOURCES Resources/Icons/ContourMap.png Resources/UI/ContourMap.ui
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT ContourMap.py)
endif()
