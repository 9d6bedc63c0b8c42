"""Recognises a model's statement that it cannot see the picture, in the languages that such data mostly has."""

import re

I_CANNOT = (
    r"I ?(?:currently |actually )?(?:can(?:no|')?t|can not|won't|will not"
    r"|(?:am|'m) (?:unable to|not able to|not capable of)"
    r"|(?:do not|don't) (?:actually )?(?:have (?:the (?:cap)?ability|access) to|feel comfortable)"
    r"|have no (?:access|way) to)"
)
PICTURES = r"(?:images?|pictures?|photos?|videos?|visual content|attachments?)"
_SEE = r"(?:see|view|access|open|process|analy[sz]e?|interpret|describe?|display|look(?:ing)? at)(?:ing)?"
# The picture itself must be what is not seen: "I cannot see the image's left edge" is an answer.
_THE_PICTURE = (
    rf"(?:the |this |that |these |any |your |an? )?(?:actual )?{PICTURES}"
    r"(?= ?[.,!;:\n\"]|$| (?:you|that|directly|itself|or|and|so|but|as|at|here|in (?:this|your)|attached|provided)\b)"
)
_STATEMENTS = (
    # "I cannot view or analyze images", but not "I cannot see a dog in the image"
    rf"\b{I_CANNOT} (?:directly |actually )?(?:{_SEE},? (?:or |and )?){{0,3}}{_THE_PICTURE}",
    rf"\bwithout (?:being able to {_SEE}|access to|seeing|viewing) {_THE_PICTURE}",
    rf"\bI (?:do not|don't) see an?y? {PICTURES}(?: in your| attached| provided|[.,])",
    rf"\b(?:{PICTURES}|graph|chart|file) (?:didn't|did not|hasn't|failed to) "
    r"(?:come through|upload|attach|load\w* (?:for me|on my))",
    rf"\b(?:{PICTURES}|image analysis) (?:(?:aren't|isn't|are not|is not) something I|(?:is|are) beyond my)",
    rf"\bI(?: was| am|'m| have)? only (?:given|been given|have|provided)\b[^.]{{0,80}}not the {PICTURES}",
    r"\b(?:I am|I'm|as) an? text-(?:based|only) (?:AI|model|assistant|language model)",
    # Chinese, Japanese and Korean
    r"我(?:目前|暂时)?(?:无法|不能|没有办法|没办法|没有|看不到)(?:直接)?"
    r"(?:(?:查看|看到|看见|收到|识别|处理|分析|访问|描述)[或和]?){0,2}"
    r"(?:[您你](?:提供|上传|发送)的|这张|该|此|任何)?(?:图片|图像|照片|视频)(?:的?内容|的能力)?(?:[，。！,.]|$)",
    r"(?:画像|写真)を(?:直接)?(?:見る|確認する|表示する|認識する|解析する)こと[がは]できません",
    r"(?:이미지|사진)[를을] (?:직접 )?(?:볼|확인할|분석할) 수 없",
    # Spanish, Portuguese, Italian, French, German and Russian
    r"\b(?:no|não|non) (?:puedo|tengo la capacidad de|consigo|posso|sono in grado di|riesco a) "
    r"(?:ver|visuali[sz]+are?|anali[sz]+are?|vedere) (?:\w{1,4} |l')?(?:im[aá]ge(?:n|nes|m|ns)|immagin[ei]|fotos?)[.,]",
    r"\b(?:je ne (?:peux|suis) pas|il m'est impossible) [\w' ]{0,25}(?:voir|consulter|analyser) "
    r"(?:\w{1,5} |[ld]')?(?:images?|photos?)[.,]",
    r"\b(?:ich kann|kann ich) (?:leider )?(?:keine (?:Bilder|Fotos)|das Bild (?:leider )?nicht) "
    r"(?:an)?(?:sehen|analys)",
    r"\bя не (?:могу|умею) (?:просматривать|видеть|увидеть|анализировать) (?:это )?(?:изображени|картинк|фото)\w*[.,]",
)
CANNOT_SEE = re.compile("|".join(_STATEMENTS), re.IGNORECASE)
