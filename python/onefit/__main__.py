import sys

from onefit.cli import main

sys.exit(main())
