shared: &shared
  model: tiny-bert
  lr: 0.02
  momentum: 0.9

quick:
  <<: *shared
  steps: 8

thorough:
  <<: *shared
  steps: 800
