from minidist import SamplingParams
from minidist.serving.metrics import Metrics


def test_a_request_that_ends_while_it_is_being_observed_breaks_nothing(llm):
    generation = llm.admission.prompt("hi", SamplingParams(max_tokens=2))
    llm.engine.submit([generation])
    generation.wait()
    # As if the events had been read just before the end, and the finish reason just after.
    generation.output.events = [event for event in generation.output.events if event[0] != "finished"]
    metrics = Metrics(llm, "tiny")
    metrics.observe([generation])
    assert b'time_to_first_token_seconds_count{model_name="tiny"} 1.0' in metrics.response().data
