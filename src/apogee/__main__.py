import os
import sys

from apogee.cli import main

if sys.argv[1:2] == ["check"] and sys.path[0] == os.getcwd():
    del sys.path[0]  # `python -m` put the project there, and none of its code may run
sys.exit(main())
