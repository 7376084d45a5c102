import sys

from certens.cli import main

sys.exit(main())
