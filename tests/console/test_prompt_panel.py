from playwright.sync_api import expect

from support.api_server import get_button

FLOW = """
    inputs: {ticket: {type: string}}
    nodes:
      sort:
        type: llm
        model: lab
        # This comment stays.
        prompt: "Sort {{ inputs.ticket }}"
    outputs: {topic: "{{ sort.text }}"}
"""
ORIGINAL_PROMPT = "Sort {{ inputs.ticket }}"


def get_editor(page):
    return page.get_by_role("textbox", name="Text", exact=True)


def save_version(page, description):
    get_button(page, "Save").click()
    page.get_by_label("Description").fill(description)
    get_button(page, "Save version").click()


def test_prompt_version_save_compare_and_restore(page, api_server, add_flow, model):
    path = add_flow("versioned", FLOW)
    page.goto("/#/flows/versioned?tab=prompts")
    save_version(page, "Plain")
    expect(page.get_by_text("In use")).to_be_visible()
    expect(page.locator(".version")).to_contain_text("token:server")
    get_editor(page).fill("File {{ inputs.ticket }}")
    save_version(page, "Tidier")
    expect(get_button(page, "Restore version 1")).to_be_visible()
    run_id = api_server.run("versioned", {"ticket": "this"})["id"]
    assert model.prompts == ["File this"]

    get_button(page, "Compare").click()
    expect(page.locator("del")).to_have_text("Sort")
    expect(page.locator("ins")).to_have_text("File")
    get_button(page, "Close").click()
    get_button(page, "Restore version 1").click()
    get_button(page.get_by_role("dialog"), "Restore").click()
    expect(get_editor(page)).to_have_value(ORIGINAL_PROMPT)
    assert ORIGINAL_PROMPT in path.read_text()
    assert "# This comment stays." in path.read_text()

    page.goto(f"/#/runs/{run_id}?node=sort")
    page.get_by_role("tab", name="Request").click()
    expect(page.get_by_text("Version 2")).to_be_visible()


def test_invalid_or_stale_edit_rejected_and_kept_in_editor(page, add_flow):
    path = add_flow("guarded", FLOW)
    page.goto("/#/flows/guarded?tab=prompts")
    get_editor(page).fill("Sort {{ inputs.tiket }}")
    save_version(page, "")
    expect(page.get_by_role("alert")).to_contain_text("tiket")
    get_button(page, "Go back").click()
    get_editor(page).fill("Mine {{ inputs.ticket }}")
    concurrent_edit = path.read_text().replace("Sort", "Theirs")
    path.write_text(concurrent_edit)
    save_version(page, "")
    expect(page.get_by_role("alert")).to_contain_text("changed")
    get_button(page, "Go back").click()
    expect(get_editor(page)).to_have_value("Mine {{ inputs.ticket }}")
    assert path.read_text() == concurrent_edit


def test_template_save_fill_and_delete(page, api_server, add_flow):
    add_flow("templated", FLOW)
    page.goto("/#/flows/templated?tab=prompts")
    get_editor(page).fill("Be [[manner]] about {{ inputs.ticket }}")
    get_button(page, "Templates").click()
    get_button(page, "Save this prompt as a template").click()
    page.get_by_label("Name").fill("from-console")
    get_button(page, "Save template").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    get_button(page, "Templates").click()
    get_button(page, "Use from-console").click()
    page.get_by_role("textbox", name="manner").fill("kind")
    get_button(page, "Put it in the editor").click()
    expect(get_editor(page)).to_have_value("Be kind about {{ inputs.ticket }}")
    get_button(page, "Templates").click()
    get_button(page, "Delete from-console").click()
    get_button(page, "Delete for good").click()
    expect(get_button(page, "Use from-console")).to_have_count(0)


def test_optimised_prompt_applied_only_when_accepted(page, add_flow, model):
    path = add_flow("optimised", FLOW)
    improved_prompt = "Shout {{ inputs.ticket }}"

    def respond(request):
        if "<prompt>" in request.prompt:
            return {"prompt": improved_prompt, "notes": "Louder."}
        return f"{request.prompt.removeprefix('Shout ')}!"

    model.respond = respond
    page.goto("/#/flows/optimised?tab=prompts")
    get_button(page, "Optimise").click()
    table = b"ticket,expected\na,a!\nb,b!\nc,c!\nd,d!\n"
    page.get_by_label("Examples").set_input_files({"name": "cases.csv", "mimeType": "text/csv", "buffer": table})
    get_button(page, "Propose a rewrite").click()
    dialog = page.get_by_role("dialog", name="Accept this rewrite?")
    for expected_text in ("0 of 2 right", "2 of 2 right", "Finding it cost", "Louder."):
        expect(dialog).to_contain_text(expected_text)
    expect(dialog.locator("ins")).to_have_text("Shout")
    assert ORIGINAL_PROMPT in path.read_text()
    get_button(dialog, "Accept").click()
    expect(get_editor(page)).to_have_value(improved_prompt)
    assert improved_prompt in path.read_text()
