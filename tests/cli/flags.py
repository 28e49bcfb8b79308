"""Flags that many commands in the tests share."""

import tasks
from tests.tasks_table import TASKS

RUN = ["--trainer.default_root_dir", "run"]
LAST = ["--ckpt_path", "run/last.ckpt"]


def task_flags(task, name):
    data_class, model_class, _ = TASKS[task]
    short = ["--model.max_new_tokens", 4] * (model_class is tasks.SFT)
    return ["--data", data_class.__name__, "--model", model_class.__name__, "--data.model_name", name, *short]
