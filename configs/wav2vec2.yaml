# Fine-tunes a pretrained wav2vec 2.0 with CTC and its own tokenizer. Needs the huggingface extra.
#   lengthwise fit --config wav2vec2 --data.train train.csv --data.val valid.csv
seed_everything: 0

model:
  class_path: lengthwise.recipes.Wav2Vec2Model
  init_args:
    name: facebook/wav2vec2-base-960h
    on_infeasible: skip
    learning_rate: 3.0e-5

data:
  train: demo:train
  val: demo:valid
  sample_rate: 16000
  tokenizer:
    kind: huggingface
    name: facebook/wav2vec2-base-960h
    normalize: [upper]
  batch_seconds: 8

trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 20
