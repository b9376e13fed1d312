import json

from passlens.app.cli.recording.attachments import save_source_excerpts
from passlens.compiler.api.tracing import Session, open_modules
from tests.app.web.programs import CANCELLATION


def test_saved_excerpt_is_an_attachment_of_the_dump(tmp_path):
    program, dump = tmp_path / "model.py", tmp_path / "dump"
    program.write_text("".join(f"line_{number}\n" for number in range(1, 21)))
    dump.mkdir()
    module = CANCELLATION.replace('op_name="шаг"', f'source_file="{program}" source_line=10')
    for stage in ("before_optimizations", "cpu_after_optimizations"):
        (dump / f"module_0000.cancellation.{stage}.txt").write_text(module)
    session = Session("cpu")
    with open_modules([dump]) as (found,):
        save_source_excerpts(found, session.trace_source(session.open_source(found)).build_report())
    with open_modules([dump]) as (found,):
        excerpts = json.loads(session.open_source(found).attachments["source_excerpts.json"]())
    assert excerpts == {str(program): {str(number): f"line_{number}" for number in range(6, 15)}}
