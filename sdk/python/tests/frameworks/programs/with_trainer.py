import sys

from common import STEPS, examples, model, report
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    output_dir=sys.argv[1],
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=STEPS,
    per_device_train_batch_size=4,
    learning_rate=1e-2,
    logging_steps=1,
    save_steps=STEPS,
)
trainer = Trainer(model(), arguments, train_dataset=examples(), eval_dataset=examples())
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
report(arguments.process_index, [*losses, trainer.evaluate()["eval_loss"]])
