"""Puts each image and video of a row where the row's text asks for it.

The text asks with a *tag*, `<image>` or `<video>`, or with a *marker*, which is another model's spelling of one.
"""

import re
from collections.abc import Sequence

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.rows.messages import (
    LINE_BREAK,
    AddedLineBreak,
    Message,
    Parts,
    Placeholder,
    media_in,
    on_separate_lines,
    substitute,
    texts_in,
    to_turns,
)
from internvl_train.data.sources.sample import MEDIA_TAGS, Part, Sample
from internvl_train.errors import BadSample

_TAGS = {kind: re.compile(tag) for kind, tag in MEDIA_TAGS.items()}
_PLACEHOLDERS = {kind: Placeholder(kind) for kind in MEDIA_TAGS}
_MARKERS = {
    MediaFile: re.compile(
        r"<\|?(?i:image|img)[ _-]?(?P<number>\d{1,4})\|?>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>"
        r"|<img>(?:<IMG_CONTEXT>|<ImageHere>)*</img>|(?:<IMG_CONTEXT>)+|<ImageHere>|<image_placeholder>"
        r"|<\|image(?:_pad)?\|>|<IMAGE>|<start_of_image>"
    ),
    Video: re.compile(
        r"<\|?video[ _-]?(?P<number>\d{1,4})\|?>|<\|vision_start\|><\|video_pad\|><\|vision_end\|>"
        r"|<\|video(?:_pad)?\|>"
    ),
}


def question_sample(text: str, media: Sequence[MediaFile | Video]) -> Sample:
    """Return a sample of one user turn, for a model to answer."""
    messages = [Message("user", [text])]
    place_media(messages, media)
    return Sample(to_turns(messages))


def place_media(
    messages: list[Message],
    media: Sequence[MediaFile | Video],
    may_have_video: bool = False,
    answers_may_have_tags: bool = True,
) -> None:
    """Put the images and videos into the messages, which are changed.

    In a row without videos, `<video>` is only a word of HTML, unless `may_have_video` is set.
    """
    if not media and _are_plain_texts(messages):
        return
    images = [part for part in media if isinstance(part, MediaFile)]
    videos = [part for part in media if isinstance(part, Video)]
    # A document whose images are in place already keeps its tags as text.
    questions = [message for message in messages if message.role == "user" or (message.is_document and images)]

    tagged_kinds = _replace_tags_in_questions(questions, bool(images), bool(videos), may_have_video)
    kinds = [_kind_of(part) for message in messages for part in message.parts]
    if answers_may_have_tags and kinds.count(MediaFile) < len(images) and _replace_tags_in_answers(messages):
        kinds.append(MediaFile)

    for kind, listed in ((Video, videos), (MediaFile, images)):
        if kind in kinds:
            _fill_placeholders(messages, kind, listed)
            if kind not in tagged_kinds:
                for question in questions:
                    _move_to_markers(question, kind)
        elif listed:
            _place_without_tags(questions, kind, listed)
    if Video in kinds or videos:
        _refuse_videos_outside_questions(messages)


def _replace_tags_in_questions(
    questions: list[Message], has_images: bool, has_videos: bool, may_have_video: bool
) -> set[type]:
    """Replace the tags by placeholders, and return the kinds that had any."""
    tagged_kinds: set[type] = set()
    if (has_videos or may_have_video) and _replace_tags(questions, Video, Video):
        tagged_kinds.add(Video)
    # LLaVA's video sets write `<image>` for the video.
    image_tag_means_video = has_videos and not has_images and not any(map(_has_video, questions))
    kind_of_image_tag = Video if image_tag_means_video else MediaFile
    if _replace_tags(questions, MediaFile, kind_of_image_tag):
        tagged_kinds.add(kind_of_image_tag)
    return tagged_kinds


def _has_video(message: Message) -> bool:
    return Video in map(_kind_of, message.parts)


def _refuse_videos_outside_questions(messages: list[Message]) -> None:
    for message in messages:
        if message.role != "user" and _has_video(message):
            raise BadSample(f"a video is in a turn of the {message.role}; it can only be in the user's")


def _are_plain_texts(messages: list[Message]) -> bool:
    for message in messages:
        for part in message.parts:
            if not isinstance(part, str) or "<" in part:
                return False
    return True


def _replace_tags(messages: list[Message], kind_of_tag: type, kind: type) -> bool:
    """Replace each tag by a placeholder of this kind, and return whether there was any."""
    tag = MEDIA_TAGS[kind_of_tag]
    found = False
    for message in messages:
        for part in message.parts:
            if isinstance(part, str) and tag in part:
                substitute(message, _TAGS[kind_of_tag], lambda _: _PLACEHOLDERS[kind])
                found = True
                break
    return found


def _replace_tags_in_answers(messages: list[Message]) -> bool:
    """Make each tag in an answer an image part, for images that the questions leave over. Say if there was any."""
    found = False
    for message in messages:
        if message.role == "assistant" and _replace_tags([message], MediaFile, MediaFile):
            message.parts = on_separate_lines(message.parts)
            found = True
    return found


def _kind_of(part: Part | Placeholder) -> type:
    return part.kind if isinstance(part, Placeholder) else type(part)


def _noun_for(kind: type) -> str:
    return MEDIA_TAGS[kind].strip("<>")


def _fill_placeholders(messages: list[Message], kind: type, media: Sequence[MediaFile | Video]) -> None:
    """Replace the placeholders of this kind by `media`, in order."""
    placeholders = [
        (message, index, part)
        for message in messages
        for index, part in enumerate(message.parts)
        if isinstance(part, Placeholder) and part.kind is kind
    ]
    if len(placeholders) != len(media):
        raise BadSample(f"{len(placeholders)} {MEDIA_TAGS[kind]} placeholders for {len(media)} {_noun_for(kind)}s")
    for number, (message, index, placeholder) in enumerate(placeholders):
        if placeholder.number not in (None, number):
            raise BadSample(f"the {_noun_for(kind)} parts' `index` values do not count up from 0")
        message.parts[index] = media[number]


def _place_without_tags(questions: list[Message], kind: type, media: Sequence[MediaFile | Video]) -> None:
    """Put the images or videos at their markers, or else at the start of the first question."""
    if not questions:
        raise BadSample(f"the sample has {_noun_for(kind)}s but no user turn to put them in")
    markers = _markers_in(questions, kind)
    if not markers:
        leading: Parts = []
        for part in media:
            leading += (part, LINE_BREAK)
        questions[0].parts = leading + questions[0].parts
    elif _markers_fit(markers, len(media)):
        _fill_markers(questions, kind, media)
    else:
        shown = ", ".join(marker[0] for marker in markers)
        raise BadSample(f"the markers {shown:.100} do not fit the row's {len(media)} {_noun_for(kind)}s")


def _move_to_markers(message: Message, kind: type) -> None:
    """Move the images or videos that are parts of this message to the markers in its text, if those fit them."""
    markers = _markers_in([message], kind)
    media = [part for part in media_in([message]) if isinstance(part, kind)] if markers else []
    if media and _markers_fit(markers, len(media)):
        other_parts = [part for part in message.parts if not isinstance(part, kind | AddedLineBreak)]
        message.parts = on_separate_lines(other_parts)
        _fill_markers([message], kind, media)


def _markers_in(messages: list[Message], kind: type) -> list[re.Match[str]]:
    return [marker for text in texts_in(messages) if "<" in text for marker in _MARKERS[kind].finditer(text)]


def _markers_fit(markers: list[re.Match[str]], count: int) -> bool:
    """Return whether there is one plain marker for each of `count` pictures, or else one number for each."""
    if not any(marker["number"] for marker in markers):
        return len(markers) == count
    if not all(marker["number"] for marker in markers):
        return False
    numbers = {int(marker["number"]) for marker in markers}
    return len(numbers) == count == max(numbers) - min(numbers) + 1


def _fill_markers(messages: list[Message], kind: type, media: Sequence[MediaFile | Video]) -> None:
    """Put each picture at its marker. A number that comes again refers back to its picture, and stays text."""
    first_number = min(int(marker["number"] or 0) for marker in _markers_in(messages, kind))
    unplaced = dict(enumerate(media))

    def picture_for(marker: re.Match[str]) -> Part:
        index = int(marker["number"]) - first_number if marker["number"] else next(iter(unplaced))
        return unplaced.pop(index, marker[0])

    for message in messages:
        substitute(message, _MARKERS[kind], picture_for)
