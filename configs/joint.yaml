# A small joint CTC/attention recogniser over words.
#   lengthwise fit --config joint --data.train train.csv --data.val valid.csv
seed_everything: 0

model:
  class_path: lengthwise.recipes.JointModel
  init_args:
    strides: [3, 2]
    ctc_weight: 0.3
    label_smoothing: 0.1
    learning_rate: 0.004

data:
  train: demo:train
  val: demo:valid
  sample_rate: 8000
  tokenizer: word
  batch_seconds: 20

trainer:
  max_epochs: 10
  gradient_clip_val: 1.0
  log_every_n_steps: 20
