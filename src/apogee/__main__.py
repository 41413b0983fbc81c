import sys

from apogee.cli import main

sys.exit(main())
