"""A conversation becomes a request. `LLM`, the server and batch runs all come this way."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from minidist.common import vllm_names
from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions
from minidist.common.sampling_params import SamplingParams
from minidist.common.validation import check_names, refuse
from minidist.text.chat.formats import CALL_FORMATS, REASONING_FORMATS
from minidist.text.chat.messages import Conversation
from minidist.text.chat.reply import ReplyFormat
from minidist.text.chat.template import Template, is_jinja, read_template
from minidist.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from minidist.text.request import Request

FOR_ADMISSION = ("add_special_tokens", "cache_salt", "with_grammar")


class Chat:
    def __init__(self, tokenizer: Tokenizer, options: EngineOptions) -> None:
        for name, formats in (("tool_call_parser", CALL_FORMATS), ("reasoning_parser", [*REASONING_FORMATS, "none"])):
            check_names([getattr(options, name)], ["auto", *formats], name)
        self._tokenizer = tokenizer
        self._template = lru_cache(maxsize=8)(lambda source: Template(tokenizer.hf, source, options))
        if options.chat_template is not None:
            tokenizer.require().chat_template = source = read_template(options.chat_template)
            self._template(source)

    def render(self, messages: Any, **options: Any) -> str:
        """The prompt for a conversation. Encode it without special tokens: the template writes its own."""
        return self._prompt(messages, options)[0]

    def prepare(
        self, admit: Callable[..., "Request"], messages: Any, params: SamplingParams, **options: Any
    ) -> "Request":
        """`messages` is a `Conversation`, or else its messages, with the rest of it in `options`."""
        how = {"add_special_tokens": False} | {name: options.pop(name) for name in FOR_ADMISSION if name in options}
        text, form = self._prompt(messages, options, getattr(params, "structured_outputs", None) is not None)
        try:
            return admit(text, params, form=form, **how)
        except InvalidArgument as error:
            error.field = "messages" if error.field == "prompt" else error.field
            raise

    def _prompt(self, given: Any, options: dict[str, Any], is_shaped: bool = False) -> tuple[str, ReplyFormat | None]:
        """The prompt; and how to read the answer, unless that is plain text."""
        options = vllm_names.call_options(options)
        check_names(options, [*Conversation.model_fields, "chat_template"], "argument")
        source = options.pop("chat_template", None)
        conversation = given if isinstance(given, Conversation) else Conversation.parse(options | {"messages": given})
        tools = conversation.chosen_tools()
        template = self._choose_template(source, with_tools=tools is not None)
        prompt = template.prompt(conversation, tools)
        continued = conversation.messages[-1].content if conversation.continue_final_message else ""
        reasoning = template.reasoning_after(prompt, continued or "", is_shaped or bool(tools and tools.required))
        return prompt, ReplyFormat(reasoning, tools, template.call_format, is_shaped) if tools or reasoning else None

    def _choose_template(self, given: Any, with_tools: bool) -> Template:
        hf = self._tokenizer.require()
        if given is None and not hf.chat_template:
            raise InvalidArgument("This model has no chat template. Send a plain prompt, or give one.", "messages")
        try:  # A model may have several, by name.
            source = hf.get_chat_template(given, tools=[] if with_tools else None)
        except (ValueError, TypeError) as error:
            raise InvalidArgument(str(error), "chat_template") from None
        if source == given and not is_jinja(source):
            raise refuse("chat_template", "the text of a Jinja template", given)
        return self._template(source)
