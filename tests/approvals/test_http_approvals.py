"""What the approval of an `http` node shows, and what an edit of it sends."""

from support.web_server import run_web_server


def test_url_and_body_displayed_as_sent(client, write_flow):
    with run_web_server() as server:
        flow = write_flow(f"""
            inputs: {{text: {{type: string}}, token: {{type: string, secret: true}}}}
            nodes:
              send:
                type: http
                method: POST
                url: "{server.url}/notes/{{{{ inputs.text }}}}"
                headers: {{Content-Type: application/x-www-form-urlencoded}}
                body: "to=team&text={{{{ inputs.text }}}}&token={{{{ inputs.token }}}}"
                approve: true
        """)
        waiting_record = client.run(flow, {"text": "a/b&to=c", "token": "made-up-token"})
        arguments = waiting_record.requests[0].arguments
        assert arguments["url"] == f"{server.url}/notes/a%2Fb%26to%3Dc"
        assert arguments["body"] == "to=team&text=a%2Fb%26to%3Dc&token=[secret token]"
        edits = {"url": arguments["url"].replace("notes", "drafts"), "body": arguments["body"].replace("team", "all")}
        assert client.approve(waiting_record.id, arguments=edits).status == "completed"
    (request,) = server.requests
    assert request.path == "/drafts/a%2Fb%26to%3Dc"
    assert request.body == b"to=all&text=a%2Fb%26to%3Dc&token=made-up-token"
