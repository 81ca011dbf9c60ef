# With a concept set (-o finish.concepts=DIR), the best units are drawn too.
finish: {name: ActivationMaps, title: "Fig. 6: activation maps of the last convolutional layer"}
skip_missing_data: true
runs:
  - experiment: fig7
