site_name: scaffold
site_description: "A PyTorch experiment template: kill a run at any moment, repeat the command, get a bitwise identical result."

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Your own code: extending.md
      - Data and evaluation: data.md
      - Training options: training.md
      - Recipes: recipes.md
      - A language model: language-model.md
      - Stopping and resuming: resuming.md
      - Editing while jobs run: editing.md
      - Debugging: debugging.md
      - Sweeps: sweeps.md
      - Predictions and cross-validation: predicting.md
      - From runs to a paper: results.md
      - From one GPU to a cluster: distributed.md
      - Spot machines and object storage: mirror.md
      - Making the project your own: own-project.md
  - Reference:
      - Configuration: config.md
      - Run folders: runs.md
      - When a run stops itself: findings.md
      - Troubleshooting: troubleshooting.md
      - Known limits: limits.md
      - Utilities: utilities.md
      - API: api.md
      - Speed: speed.md
      - Internals: internals.md

theme:
  name: material
  font: false  # The site then needs no network.
  features: [navigation.sections, content.code.copy]

extra_css: [wide.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
