import sys

from apogee.distributed.multiproc import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
