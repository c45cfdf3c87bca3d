import sys

from kverify._cli import main

sys.exit(main())
