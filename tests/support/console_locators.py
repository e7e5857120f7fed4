"""Locators of the panels of the console's run page."""


def get_graph_node(page, name):
    return page.get_by_role("group", name="Graph").locator(f"[data-node={name}]")


def get_details_panel(page):
    return page.get_by_role("region", name="Details")
