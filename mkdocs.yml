site_name: ipu_optim
site_dir: build/site
strict: true
theme: {name: readthedocs, highlightjs: false}
plugins: [search]
hooks: [docs/changelog_page.py]
exclude_docs: |
  *.py
  __pycache__/
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - README.md
  - Start: [start/install.md, start/first-pipeline.md, start/migrating.md, start/first-hour.md]
  - Guides:
      - guides/audit.md
      - guides/keras.md
      - guides/pipelined-keras.md
      - guides/estimators.md
      - guides/mixed-precision.md
      - guides/fine-tuning.md
      - guides/checkpoints.md
      - guides/training.md
      - guides/tuning.md
      - guides/planning.md
      - guides/benchmarking.md
      - guides/on-an-ipu.md
      - guides/scaling-out.md
      - guides/own-optimizer.md
  - The CPU fallback:
      - fallback/running.md
      - fallback/contents.md
      - fallback/compiling.md
      - fallback/refusals.md
      - fallback/arithmetic.md
      - fallback/addons.md
  - Reference:
      - reference/options.md
      - reference/optimizers.md
      - reference/schedules.md
      - reference/configs.md
      - reference/dialects.md
      - reference/api.md
      - reference/glossary.md
  - Project: [project/checks.md, project/performance.md, project/architecture.md, project/changelog.md]
