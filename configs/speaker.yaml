# A small speaker classifier with statistics pooling. `label` is the column of classes.
#   lengthwise fit --config speaker --data.train train.csv --data.val valid.csv
seed_everything: 0

model:
  class_path: lengthwise.recipes.SpeakerModel
  init_args:
    embedding_size: 64
    learning_rate: 0.003

data:
  train: demo:train
  val: demo:valid
  sample_rate: 8000
  label: speaker
  tokenizer: none
  batch_seconds: 20

trainer:
  max_epochs: 6
  gradient_clip_val: 1.0
  log_every_n_steps: 20
