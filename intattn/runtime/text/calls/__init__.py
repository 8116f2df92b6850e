"""Tool calls in any form of tables/forms.py: reading them, writing them, and a grammar that allows only them."""
