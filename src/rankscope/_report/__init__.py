"""`rankscope report`: journals in; a terminal page, JSON or HTML out."""
