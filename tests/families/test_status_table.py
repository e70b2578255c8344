"""The table in docs/families.md."""

from family_table import PAGE, with_table


def test_the_table_is_current():
    page = PAGE.read_text("utf-8")
    assert page == with_table(page), "Run tools/family_table.py."
