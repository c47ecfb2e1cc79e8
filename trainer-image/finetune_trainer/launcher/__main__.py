import sys

from finetune_trainer.launcher.supervisor import main

sys.exit(main())
