model:
  name: tiny-bert
data:
  file: requests.csv
  held_out: 0.25
optimizer:
  lr: 2e-3  # the paper has a smaller one
epochs: 2
