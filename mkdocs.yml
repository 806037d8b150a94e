# pip install -e '.[docs]' && mkdocs serve
site_name: camix
site_description: Calibrated ensembles in JAX and Flax
use_directory_urls: false  # The site then opens from a folder, and `<img src>` needs no other path.
hooks: [docs/site_hook.py]
watch: [camix, README.md, CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  site_hook.py
  __pycache__/
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.integrate]

extra_css: [tables.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # As on GitHub.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # The source is read, and never imported.
            extensions: ["docs/site_hook.py:FenceExamples"]
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "^__call__$"]
            members_order: source
            separate_signature: true
            line_length: 88
            show_signature_annotations: true
            show_root_heading: true
            show_root_full_path: false
            merge_init_into_class: true

nav:
  - Home: README.md
  - "Part 1: research":
      - tutorials/reproduce.md
      - tutorials/add-a-method.md
      - results.md
      - method.md
      - experiments.md
      - configuration.md
      - datasets.md
      - run-folders.md
      - ensembles-from-runs.md
      - architecture.md
      - api.md
      - debugging.md
      - scaling.md
      - performance.md
  - "Part 2: your own data":
      - tutorials/calibrate.md
      - your-data.md
      - pretrained.md
      - scoring.md
      - decisions.md
      - shift.md
  - Reference:
      - camix: reference/camix.md
      - camix.trainer: reference/trainer.md
      - camix.models: reference/models.md
      - camix.augment: reference/augment.md
      - camix.losses: reference/losses.md
      - camix.optim: reference/optim.md
      - camix.posterior: reference/posterior.md
      - camix.metrics: reference/metrics.md
      - camix.posthoc: reference/posthoc.md
      - camix.report: reference/report.md
      - camix.data: reference/data.md
  - Project:
      - CONTRIBUTING.md
      - CHANGELOG.md
