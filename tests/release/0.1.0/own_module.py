import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from transformers import AutoModelForSequenceClassification

from datamodules import PreferenceDM
from tasks import SaveOnSigterm

NAME = "distilbert/distilbert-base-uncased"


class MyRewardModel(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=1).train()

    def training_step(self, batch):
        rewards = self.model(batch["input_ids"], batch["attention_mask"]).logits[:, 0]
        chosen, rejected = rewards.chunk(2)
        return -F.logsigmoid(chosen - rejected).sum() * batch["loss_scale"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


trainer = Trainer(max_epochs=1, callbacks=[SaveOnSigterm()])
trainer.fit(MyRewardModel(), PreferenceDM(model_name=NAME))
