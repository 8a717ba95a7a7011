slicerMacroBuildScriptedModule(
  NAME LiverResidual
  SCRIPTS
    LiverResidual.py
    LiverResidualLib/__init__.py
    LiverResidualLib/logic.py
    LiverResidualLib/navigation.py
    LiverResidualLib/preparation.py
    LiverResidualLib/stylus_panel.py
    LiverResidualLib/views.py
    LiverResidualLib/widget.py
  RESOURCES Resources/Icons/LiverResidual.png Resources/UI/LiverResidual.ui
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT LiverResidual.py)
endif()
