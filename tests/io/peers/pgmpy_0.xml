<?xml version='1.0' encoding='utf-8'?>
<BIF VERSION="0.3">
  <NETWORK>
    <NAME>UNTITLED</NAME>
    <VARIABLE TYPE="nature">
      <NAME>v11</NAME>
      <OUTCOME>_5</OUTCOME>
      <OUTCOME>_7_5</OUTCOME>
      <PROPERTY />
    </VARIABLE>
    <VARIABLE TYPE="nature">
      <NAME>v14</NAME>
      <OUTCOME>very low</OUTCOME>
      <OUTCOME>10 _</OUTCOME>
      <PROPERTY />
    </VARIABLE>
    <VARIABLE TYPE="nature">
      <NAME>v16</NAME>
      <OUTCOME>_1_2_</OUTCOME>
      <OUTCOME>_3_4_</OUTCOME>
      <PROPERTY />
    </VARIABLE>
    <VARIABLE TYPE="nature">
      <NAME>v5</NAME>
      <OUTCOME>no</OUTCOME>
      <OUTCOME>yes</OUTCOME>
      <PROPERTY />
    </VARIABLE>
    <VARIABLE TYPE="nature">
      <NAME>v7</NAME>
      <OUTCOME>3</OUTCOME>
      <OUTCOME>2</OUTCOME>
      <PROPERTY />
    </VARIABLE>
    <DEFINITION>
      <FOR>v11</FOR>
      <GIVEN>v7</GIVEN>
      <GIVEN>v5</GIVEN>
      <GIVEN>v14</GIVEN>
      <TABLE>0.5 0.5 0.5 0.5 0.5 0.5 0.5 0.5 0.5 0.5 0.5 0.5 0.5 0.5 0.5 0.5 </TABLE>
    </DEFINITION>
    <DEFINITION>
      <FOR>v14</FOR>
      <GIVEN>v7</GIVEN>
      <TABLE>0.0 1.0 1.0 0.0 </TABLE>
    </DEFINITION>
    <DEFINITION>
      <FOR>v16</FOR>
      <GIVEN>v7</GIVEN>
      <GIVEN>v14</GIVEN>
      <TABLE>0.32 0.68 0.9166666666666666 0.08333333333333333 0.5172413793103449 0.4827586206896552 0.8095238095238095 0.19047619047619047 </TABLE>
    </DEFINITION>
    <DEFINITION>
      <FOR>v5</FOR>
      <GIVEN>v14</GIVEN>
      <TABLE>0.5 0.5 0.5 0.5 </TABLE>
    </DEFINITION>
    <DEFINITION>
      <FOR>v7</FOR>
      <TABLE>0.2 0.8 </TABLE>
    </DEFINITION>
  </NETWORK>
</BIF>
