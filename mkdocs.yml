site_name: zipfact
use_directory_urls: false # so that site/index.html opens from disk
hooks: [docs/site/hooks.py]
exclude_docs: site/*.py
watch: [README.md]
extra_css: [site/style.css]

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from the web
  navigation_depth: 3

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: { noclasses: true, pygments_style: friendly }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site/docstrings.py]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - Tutorials:
      - first-lists.md
      - covariate.md
      - tutorial.md
      - single-cell.md
  - How to:
      - installing.md
      - data.md
      - stack.md
      - fitting.md
      - cluster.md
      - saving.md
      - serving.md
      - deploying.md
      - scikit-learn.md
      - evaluating.md
      - diagnostics.md
      - compiler.md
      - checking.md
      - own-model.md
  - Models:
      - models/regional.md
      - models/bpf.md
      - models/hpf.md
      - models/hurdle.md
      - models/nbf.md
      - models/nnm.md
      - models/gr-zipf.md
      - models/zipf.md
      - models/amp-zipf.md
      - models/zip.md
      - models/zip-regression.md
      - models/nmf.md
  - Measured:
      - studies.md
      - benchmarks.md
  - Reference:
      - limits.md
      - reference/zipfact.md
      - reference/models.md
      - reference/methods.md
      - reference/diagnostics.md
      - reference/plots.md
      - reference/studies.md
      - reference/single_cell.md
      - reference/sklearn.md
      - reference/experimental.md
  - Developing:
      - architecture.md
