"""Every option, declared once. A function's signature, its command's flags and a recipe file's keys follow."""
