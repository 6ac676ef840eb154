# A small transducer over characters.
#   lengthwise fit --config transducer --data.train train.csv --data.val valid.csv
seed_everything: 0

model:
  class_path: lengthwise.recipes.TransducerModel
  init_args:
    strides: [3]
    context: 3
    ctc_weight: 0.5
    learning_rate: 0.004

data:
  train: demo:train
  val: demo:valid
  sample_rate: 8000
  tokenizer: char
  batch_seconds: 20

trainer:
  max_epochs: 8
  gradient_clip_val: 1.0
  log_every_n_steps: 20
