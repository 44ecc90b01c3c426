site_name: scaffold
site_description: "A PyTorch experiment template: kill a run at any moment, repeat the command, get a bitwise identical result."

nav:
  - Home: index.md
  - Start:
      - install.md
      - tutorial.md
      - coming-from.md
      - own-project.md
  - How-to:
      - data.md
      - tasks.md
      - training.md
      - optimizers.md
      - fine-tuning.md
      - logging.md
      - resuming.md
      - editing.md
      - distributed.md
      - slurm.md
      - mirror.md
      - sweeps.md
      - cross-validation.md
      - results.md
      - predicting.md
      - debugging.md
  - Examples:
      - recipes.md
      - language-model.md
  - Concepts:
      - steps.md
      - reproducibility.md
      - glossary.md
  - Reference:
      - config.md
      - config-keys.md
      - commands.md
      - findings.md
      - api.md
      - utilities.md
      - runs.md
      - troubleshooting.md
      - limits.md
      - platforms.md
      - speed.md
      - internals.md

exclude_docs: "*.py"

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
