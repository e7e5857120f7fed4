"""Operates the console's confirmation dialogs."""

from support.api_server import get_button


def confirm_action(page, button_name, confirmation_name):
    get_button(page, button_name).click()
    get_button(page.get_by_role("dialog"), confirmation_name).click()
