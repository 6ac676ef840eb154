# A small CTC recogniser over characters.
#   lengthwise fit --config ctc --data.train train.csv --data.val valid.csv
seed_everything: 0

model:
  class_path: lengthwise.recipes.CTCModel
  init_args:
    strides: [3]
    on_infeasible: skip
    learning_rate: 0.004

data:
  train: demo:train
  val: demo:valid
  sample_rate: 8000
  tokenizer: char
  batch_seconds: 12

trainer:
  max_epochs: 30
  gradient_clip_val: 1.0
  log_every_n_steps: 20
