# Overlay: a policy answers three fixed prompts before training and at each validation. The run's report shows its replies.
trainer:
  callbacks+:
    - class_path: tasks.SampleReplies
