"""A stock Trainer script that saves at every step, and kills its last rank at a random moment in its first attempts."""

SOURCE = """\
import os, random, signal, sys, threading, torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from finetune_trainer import latest_checkpoint, output_folder, report_result
from finetune_trainer.callback import FineTuneCallback

KILLS, ATTEMPT = int(sys.argv[1]), int(os.environ["FINETUNE_ATTEMPT"])

class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(torch.nn.functional.dropout(x, 0.1)) - labels).square().mean()}

class Kill(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.step = max(state.global_step + 2, 5 * ATTEMPT)

    def on_step_end(self, args, state, control, **_):
        chance = random.Random(ATTEMPT)
        if ATTEMPT <= KILLS and state.global_step == self.step and args.process_index == ATTEMPT % args.world_size:
            threading.Timer(chance.uniform(0, 0.03), os.kill, (os.getpid(), signal.SIGKILL)).start()

def train(folder, **options):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(512), "labels": torch.randn(512)} for _ in range(48)]
    arguments = TrainingArguments(
        folder, max_steps=5 * KILLS + 25, per_device_train_batch_size=4, disable_tqdm=True, **options
    )
    return Trainer(Net(512, 512), arguments, train_dataset=rows)

trainer = train(output_folder(), save_steps=1, save_total_limit=2)
trainer.add_callback(FineTuneCallback())
trainer.add_callback(Kill())
trainer.train(resume_from_checkpoint=latest_checkpoint())
unbroken = train(os.path.join(os.environ.get("TMPDIR", "/tmp"), "unbroken"), save_strategy="no")
unbroken.train()
is_same = torch.equal(trainer.model.weight, unbroken.model.weight)
report_result(value={"steps": trainer.state.global_step, "ranks": trainer.args.world_size, "same": is_same})
"""


def script_fields(kills):
    return {"source": SOURCE, "args": [str(kills)]}


def expected(kills, ranks):
    return {"steps": 5 * kills + 25, "ranks": ranks, "same": True}
