site_name: lengthwise
site_description: A speech data layer for PyTorch Lightning
strict: true
use_directory_urls: false
hooks: [scripts/docs_hooks.py]
watch: [src, notebooks, tests/public_api.txt]
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the theme's own would come from another host
  icon: {logo: material/waveform}
  favicon: favicon.svg
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-.,:()\[\]="`/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            extensions: [scripts/docs_griffe.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_attribute_values: false
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - getting-started.md
  - glossary.md
  - Guides:
      - guides/existing-model.md
      - guides/hugging-face.md
      - guides/long-recordings.md
      - guides/cluster.md
      - Migrating: migrating.md
      - examples.md
      - Notebooks:
          - Lengths: notebooks/1_lengths.md
          - Auditing and sealing: notebooks/2_auditing.md
          - Training and word times: notebooks/3_training.md
          - Your own corpus: notebooks/4_corpus.md
  - Models:
      - lengths.md
      - Auditing: auditing.md
      - sealing.md
      - layers.md
      - losses.md
      - time.md
      - Training: training.md
      - deployment.md
  - Data:
      - corpora.md
      - Audio: audio.md
      - loading.md
      - tokenizers.md
      - Shards: shards.md
      - distributed.md
      - kaldi.md
  - Reference:
      - Commands and settings: reference.md
      - Python API:
          - api/index.md
          - api/lengthwise.md
          - api/results.md
          - api/auditing.md
          - api/callbacks.md
          - api/data.md
          - api/nn.md
          - api/losses.md
          - api/ctc.md
          - api/recipes.md
          - api/kaldi.md
          - api/compat.md
          - api/errors.md
      - formats.md
      - performance.md
      - architectures.md
      - How the code is laid out: architecture.md
