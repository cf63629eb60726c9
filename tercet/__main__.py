import sys

from tercet.frontend.cli import main

sys.exit(main())
