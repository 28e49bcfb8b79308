"""The top-level help. It imports no library, so that it prints at once. A test checks it against the real classes."""

from tasks.runs.program_name import program

_ABOUT = "Exact, fast data for LLM post-training. Start with: fit --data PreferenceDM"
COMMANDS = {
    "fit": "Trains a model, or resumes a run.",
    "validate": "Prints the metrics on val_data, or on the rows that are held out of train_data.",
    "test": "Prints the metrics on test_data, and writes them with their intervals to a file.",
    "compare": "Says whether a second model is better than a first.",
    "predict": "Writes one line of results for each row of predict_data.",
    "generate": "Samples answers to each prompt of predict_data, and writes them as a file that GroupDM takes.",
    "inspect": "Shows what the model would be fed, without loading its weights.",
    "prepare": "Prepares all splits once, and writes a folder that `fit` takes as --data.prepared.",
    "export": "Writes a folder that stock transformers loads, with the tokenizer and template, and checks it.",
}
CLASSES = """\
DataModules (--data), with their models; the first is the default:
  PreferenceDM        Pairs of a chosen and a rejected reply to one prompt. [DPO, RewardModel]
  GroupDM             Several scored or ranked answers to one prompt, or agent runs with rewards.
                      [DPO, RewardModel, GRPO, INPO, SFT, Distill]
  FeedbackDM          Replies that are each marked good or bad. [KTO, SFT, Distill]
  NashPreferenceDM    Preference pairs for iterative Nash policy optimization. [INPO]
  SupervisedDM        Conversations, prompts with completions, or plain texts, to imitate. [SFT, Distill]
  GSM8KDM             Questions with worked answers; `test` generates and scores the final answer. [SFT, Distill]
  PretokenizedDM      Token ids with `prompt_ids` or `labels`, trained as they are. [SFT, Distill]
  ArenaDM             Battles between two responses, for a judge that says A, B or tie. [Classifier]
  ProcessRewardDM     Solutions in which every step is labelled good or bad. [ProcessRewardModel]
  CriticDM            Continuations of a prompt, each with a rating. [Critic]
  RatingDM            Responses to prompts, each with a rating on several attributes. [Regression]

Models (--model):
  DPO                 Trains a policy to prefer the better reply.
  RewardModel         Gives each reply a score, higher for the better one.
  GRPO                Raises the answers that scored above their group's mean, in clipped steps.
  INPO                One round of self-play against the previous iterate, held near a reference.
  SFT                 Trains a language model on the targets, and generates greedily from prompts.
  Distill             Trains a language model to give a teacher's probabilities at the targets.
  KTO                 Makes good replies likelier than the reference does, and bad ones less likely.
  Classifier          Gives each example a probability for each of the DataModule's `classes`.
  ProcessRewardModel  Reads the logits of the reward tokens at the end of each step.
  Critic              Rates a continuation, by regression or with one class for each rating.
  Regression          Predicts a rating for each attribute, with the mean squared error as its loss.

To see the options of a DataModule and its model: fit --data PreferenceDM --help"""


def overview() -> str:
    head = f"usage: {program()} COMMAND [options]\n\n{_ABOUT}"
    commands = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    return f"{head}\n\nCommands, each with its own --help:\n{commands}\n\n{CLASSES}"
