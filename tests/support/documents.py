"""PDFs that are written by hand, and the pictures that they must become."""

from typing import NamedTuple

from PIL import Image

from tests.support.media_files import image_file


class Sheet(NamedTuple):
    """A white page with a colour in its top left quarter. The sides are in points."""

    colour: tuple[int, int, int]
    width: int = 40
    height: int = 30

    def page(self, more=""):
        red, green, blue = (level / 255 for level in self.colour)
        drawing = f"{red} {green} {blue} rg 0 {self.height / 2} {self.width / 2} {self.height / 2} re f"
        return PdfPage(self.width, self.height, drawing, more)

    def picture(self, scale=2):
        image = Image.new("RGB", (self.width * scale, self.height * scale), "white")
        image.paste(self.colour, (0, 0, image.width // 2, image.height // 2))
        return image


class PdfPage(NamedTuple):
    width: int
    height: int
    drawing: str
    more: str = ""  # entries of its dictionary


SHEETS = [Sheet((255, 0, 0)), Sheet((0, 51, 255), 30, 44), Sheet((0, 102, 0))]


def pdf_file(pages, *, objects=(), catalog="", trailer=""):
    """`objects` are numbered from 3."""
    bodies = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>", "", *objects]
    kids = []
    for page in pages:
        bodies.append(f"<< /Length {len(page.drawing)} >>\nstream\n{page.drawing}\nendstream")
        box = f"[0 0 {page.width} {page.height}]"
        bodies.append(f"<< /Type /Page /Parent 2 0 R /MediaBox {box} /Contents {len(bodies)} 0 R {page.more} >>")
        kids.append(f"{len(bodies)} 0 R")
    bodies[1] = f"<< /Type /Pages /Count {len(kids)} /Kids [{' '.join(kids)}] >>"

    text = "%PDF-1.4\n"
    table = f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    ending = f"trailer\n<< /Size {len(bodies) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + ending).encode()


def pdf_of(sheets):
    return pdf_file([sheet.page() for sheet in sheets])


def tiff_of(sheets):
    first, *rest = [sheet.picture() for sheet in sheets]
    return image_file(first, "TIFF", save_all=True, append_images=rest)


def locked_pdf():
    """No empty password fits its hashes."""
    encryption = f"<< /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >>"
    return pdf_file([SHEETS[0].page()], objects=[encryption], trailer=f"/Encrypt 3 0 R /ID [<{'01' * 16}> <00>]")


def text_page(*lines):
    """An A4 page. Each line is (x, y, size, text), and a size above 12 is bold."""
    fonts = [f"/{name} << /Type /Font /Subtype /Type1 /BaseFont /{name} >>" for name in ("Helvetica", "Helvetica-Bold")]
    drawing = [
        f"BT /{'Helvetica-Bold' if size > 12 else 'Helvetica'} {size} Tf {x} {y} Td ({text}) Tj ET"
        for x, y, size, text in lines
    ]
    return PdfPage(595, 842, "\n".join(drawing), f"/Resources << /Font << {' '.join(fonts)} >> >>")
