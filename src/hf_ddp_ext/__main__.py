import sys

from hf_ddp_ext.cli import main

sys.exit(main())
