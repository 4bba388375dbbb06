# For Zensical, which `make docs` runs.
site_name: Samerun
site_description: Multi-GPU PyTorch training where one config is one run.
use_directory_urls: false  # so that site/index.html opens with no server

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

plugins: [search]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - tutorial.md
      - guides/from-pytorch.md
      - guides/from-lightning.md
      - guides/from-accelerate.md
      - guides/from-trl.md
  - Your code:
      - guides/trainer.md
      - guides/evaluation.md
      - guides/custom-steps.md
      - guides/auxiliary-models.md
      - guides/special-losses.md
      - guides/callbacks.md
      - guides/scripts.md
  - Models and data:
      - guides/fine-tuning.md
      - guides/stages.md
      - guides/pre-training.md
      - guides/language-models.md
      - guides/chat-data.md
      - guides/post-training.md
      - guides/rewards.md
      - guides/distillation.md
      - guides/embeddings.md
      - guides/hugging-face.md
      - guides/large-models.md
      - guides/large-data.md
      - guides/batching.md
      - guides/streams.md
      - guides/faster.md
  - Machines:
      - guides/machines.md
      - guides/clusters.md
      - guides/spot-instances.md
  - Results:
      - guides/comparing.md
      - guides/folds.md
      - guides/forks.md
      - guides/trackers.md
      - guides/exporting.md
      - guides/predicting.md
      - guides/studies.md
      - guides/pbt.md
  - Problems:
      - guides/debugging.md
      - guides/regressions.md
      - guides/troubleshooting.md
  - How it works:
      - promise.md
      - resume-check.md
      - stops.md
      - speed.md
  - Reference:
      - reference/config-keys.md
      - reference/configs.md
      - reference/api.md
      - reference/command-line.md
      - reference/launching.md
      - reference/clusters.md
      - reference/datasets.md
      - reference/tasks.md
      - reference/examples.md
      - reference/study-file.md
      - reference/searches.md
      - reference/run-files.md
      - reference/glossary.md
      - reference/compatibility.md
  - The project:
      - contributing.md
      - architecture.md
