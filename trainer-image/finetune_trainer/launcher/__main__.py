import sys

from finetune_trainer.launcher.supervisor import launch

sys.exit(launch())
