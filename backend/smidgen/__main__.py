import sys

from smidgen.commands.main import main

sys.exit(main())
