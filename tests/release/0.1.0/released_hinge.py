from tasks import BaseTask, Outcome


class HingeReward(BaseTask):
    """A reward model with a hinge loss."""

    def head_size(self):
        return 1

    def outcome(self, batch):
        chosen, rejected = self.scores(batch)[:, 0].chunk(2)
        return Outcome((1 - chosen + rejected).relu(), {"accuracy": chosen > rejected})

    def predictions(self, batch):
        return {"chosen_reward": self.scores(batch)[:, 0].chunk(2)[0]}
